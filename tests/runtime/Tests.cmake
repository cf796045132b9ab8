target_link_libraries(runtime_test PRIVATE nlohmann_json::nlohmann_json)

if(TARGET meshfuse_mpi)
  add_executable(runtime_mismatch ${CMAKE_CURRENT_LIST_DIR}/programs/mismatch.cpp)
  target_link_libraries(runtime_mismatch PRIVATE meshfuse_mpi)
  function(mismatch_test difference message)
    add_test(NAME runtime_mpi_${difference} COMMAND ${MPIEXEC_EXECUTABLE} -np 2 $<TARGET_FILE:runtime_mismatch> ${difference})
    set_tests_properties(runtime_mpi_${difference} PROPERTIES ENVIRONMENT "${LOOPBACK_MPI}" TIMEOUT 120
                         PASS_REGULAR_EXPRESSION "${message}")
  endfunction()
  mismatch_test(size "rank 0 has `t = 8` where rank 1 has `t = 10`")
  mismatch_test(program "disagree on the program: rank 0 has `[^`]*sin[^`]*` where rank 1 has `[^`]*cos")
endif()
