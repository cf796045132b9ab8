target_compile_definitions(runtime_test PRIVATE MESHFUSE_SOURCE="${MESHFUSE_TEST_SOURCE}")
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

  add_executable(runtime_failing_peer ${CMAKE_CURRENT_LIST_DIR}/programs/failing_peer.cpp)
  target_link_libraries(runtime_failing_peer PRIVATE meshfuse_mpi)
  function(failing_peer_test failure timeout message)
    add_test(NAME runtime_mpi_peer_${failure}
             COMMAND ${MPIEXEC_EXECUTABLE} -np 2 $<TARGET_FILE:runtime_failing_peer> ${failure})
    set_tests_properties(runtime_mpi_peer_${failure} PROPERTIES TIMEOUT 120 PASS_REGULAR_EXPRESSION "${message}"
                         ENVIRONMENT "${LOOPBACK_MPI};MESHFUSE_FORCE=fused_collectives;MESHFUSE_TIMEOUT=${timeout}")
  endfunction()
  failing_peer_test(aborts 600 "rank 0, step 0 .kernel [^)]*.: rank 1 gave up: out of patience")
  failing_peer_test(stalls 10 "step 0 .kernel [^)]*. on rank 0: timed out after 10 s waiting for rank 1")
endif()

if(TARGET stand_in_nccl)
  set(sources guest_test.cpp heap_count.cpp memory_guest_test.cpp nccl_guest_test.cpp peer_guest_test.cpp)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/programs/)
  add_executable(guest_test ${sources})
  target_link_libraries(guest_test PRIVATE meshfuse_harness meshfuse_cuda_headers GTest::gmock GTest::gtest_main)
  add_dependencies(guest_test stand_ins)
  function(stand_in_test name environment)
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${STAND_INS};${environment}" FAIL_REGULAR_EXPRESSION SKIPPED
                         TIMEOUT 300)
  endfunction()
  stand_in_test(guest_on_stand_ins "" guest_test --gtest_filter=Guest.*)
  stand_in_test(peers_on_stand_ins "" guest_test --gtest_filter=PeersOn*)
  stand_in_test(quiet_guest_on_stand_ins MESHFUSE_STAND_IN=noop guest_test --gtest_filter=QuietGuest.*)
  set(few_kernels MESHFUSE_LOADED_KERNELS=8 MESHFUSE_CACHE_MB=0)
  stand_in_test(unloading_on_stand_ins "${few_kernels};MESHFUSE_STAND_IN=blank_cubins" guest_test
                --gtest_filter=FewKernels.*)
  stand_in_test(bounded_memory_on_stand_ins "${few_kernels};MESHFUSE_STAND_IN=noop,blank_cubins" guest_test
                --gtest_filter=QuietFewKernels.*)
  stand_in_test(runtime_on_stand_ins MESHFUSE_TEST_DEVICE=cuda runtime_test --gtest_filter=Executor*:Ranks*)
endif()
