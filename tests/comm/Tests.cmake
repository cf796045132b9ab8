if(TARGET stand_in_nccl)
  target_sources(comm_test PRIVATE comm/nccl/nccl_test.cpp)
  target_link_libraries(comm_test PRIVATE meshfuse_nccl_headers)
  add_dependencies(comm_test stand_ins)
  add_test(NAME comm_on_stand_ins COMMAND comm_test --gtest_filter=*Cuda*)
  set_tests_properties(comm_on_stand_ins PROPERTIES ENVIRONMENT "${STAND_INS}" FAIL_REGULAR_EXPRESSION SKIPPED
                       TIMEOUT 300)

  # tools/gpu_check runs this one on a real GPU.
  add_executable(one_gpu_test comm/nccl/one_gpu_test.cpp)
  target_include_directories(one_gpu_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/csrc)
  target_link_libraries(one_gpu_test PRIVATE meshfuse meshfuse_device meshfuse_cuda_headers GTest::gmock)
  # The shared library hides the type information of the communicator that this test calls into.
  target_compile_options(one_gpu_test PRIVATE -fno-sanitize=vptr)
  add_dependencies(one_gpu_test stand_ins)
  add_test(NAME nccl_processes_on_stand_ins COMMAND one_gpu_test --gtest_brief=1)
  set_tests_properties(nccl_processes_on_stand_ins PROPERTIES ENVIRONMENT "${STAND_INS}" TIMEOUT 300)
endif()

if(NOT TARGET meshfuse_mpi)
  return()
endif()
add_executable(mpi_test comm/mpi/mpi_test.cpp)
target_include_directories(mpi_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(mpi_test PRIVATE meshfuse::mpi meshfuse::meshfuse GTest::gmock)
target_compile_options(mpi_test PRIVATE -fno-sanitize=vptr)  # as for one_gpu_test

# Runs mpi_test on four ranks. With FAILS, the job must end in an error that matches it.
function(meshfuse_mpi_test name filter)
  cmake_parse_arguments(TEST "" "DEVICE;FAILS" "ENVIRONMENT" ${ARGN})
  set(command ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:mpi_test> --gtest_brief=1
      --gtest_filter=${filter} ${TEST_DEVICE})
  if(TEST_FAILS)
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" "-DPATTERN=${TEST_FAILS}"
                                  -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/mpi/expect_failure.cmake)
    list(APPEND TEST_ENVIRONMENT MESHFUSE_TIMEOUT=3)
  else()
    add_test(NAME ${name} COMMAND ${command})
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${LOOPBACK_MPI};${TEST_ENVIRONMENT}" TIMEOUT 300)
endfunction()

meshfuse_mpi_test(mpi Mpi*)
meshfuse_mpi_test(mpi_stalled_rank Lost.Stalled FAILS "error: rank ., step 7 .*timed out after 3 s waiting for rank 2")
meshfuse_mpi_test(mpi_absent_rank Lost.NeverArrived FAILS "error: connecting: timed out")
# Open MPI ends this job itself; a launcher that does not leaves it to the timeout.
meshfuse_mpi_test(mpi_killed_rank Lost.Killed FAILS "signal 9|error: rank ., step 7")
if(TARGET stand_in_nccl)
  meshfuse_mpi_test(nccl_on_one_gpu Mpi.* DEVICE cuda)
  set_tests_properties(nccl_on_one_gpu PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)
  set(environment ${STAND_INS} TMPDIR=${CMAKE_CURRENT_BINARY_DIR})  # lost ranks leave their messages there
  meshfuse_mpi_test(nccl_on_stand_ins Mpi.* DEVICE cuda ENVIRONMENT ${STAND_INS})
  set_tests_properties(nccl_on_stand_ins PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED)
  meshfuse_mpi_test(nccl_stalled_rank_on_stand_ins Lost.Stalled DEVICE cuda ENVIRONMENT ${environment}
                    FAILS "error: rank ., step 7 .*timed out")
endif()

add_executable(lost_rank_test comm/mpi/lost_rank_test.cpp)
target_include_directories(lost_rank_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(lost_rank_test PRIVATE meshfuse::mpi meshfuse::meshfuse GTest::gmock)
function(lost_rank_tests suffix device environment)
  foreach(workload overlapped fused chunked)
    set(name mpi_lost_rank_${workload}${suffix})
    set(command ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:lost_rank_test> --gtest_brief=1
        ${device} ${workload})
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/${name}
                                  -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/mpi/lost_rank.cmake)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${LOOPBACK_MPI};${environment}" TIMEOUT 300)
  endforeach()
endfunction()
lost_rank_tests("" emulator "")
if(TARGET stand_in_nccl)
  add_dependencies(lost_rank_test stand_ins)
  lost_rank_tests(_on_stand_ins cuda "${STAND_INS}")
endif()
