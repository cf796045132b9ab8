find_package(GTest REQUIRED)

# Tests spend their time in the library, so optimizing them would only slow the build.
add_compile_options(-O0)

set(MESHFUSE_TEST_SOURCE ${PROJECT_SOURCE_DIR} CACHE STRING "Where tests find the README, docs/ and examples/")

# The environment of tests that use MPI: on one machine, with more ranks than cores, and as root too.
set(LOOPBACK_MPI OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
    OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_plm=isolated OMPI_MCA_mpi_yield_when_idle=1
    OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
    LSAN_OPTIONS=fast_unwind_on_malloc=0:print_suppressions=0:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/comm/mpi/leaks.supp)

# Runs whole programs; a test folder gets it by naming `harness` in place of `runtime`.
add_library(meshfuse_harness STATIC harness/addends.cpp harness/run_program.cpp harness/scribbled_blocks.cpp
            harness/single_kernel.cpp)
target_include_directories(meshfuse_harness PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(meshfuse_harness PUBLIC meshfuse_runtime GTest::gtest)

# Builds tests/<folder>/*.cpp as <folder>_test. A folder with further needs has a Tests.cmake.
function(meshfuse_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(${folder}_test ${sources})
  target_include_directories(${folder}_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  list(TRANSFORM ARGN PREPEND meshfuse_)
  target_link_libraries(${folder}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  add_test(NAME ${folder} COMMAND ${folder}_test)
  include(${folder}/Tests.cmake OPTIONAL)
endfunction()

include(stand_ins/StandIns.cmake)

meshfuse_tests(support support)
meshfuse_tests(symbolic symbolic)
meshfuse_tests(layout ir)
meshfuse_tests(ir text)
meshfuse_tests(ops ops)
meshfuse_tests(text text reference)
meshfuse_tests(reference reference text)
meshfuse_tests(cost cost)
meshfuse_tests(sharding harness)
meshfuse_tests(overlap harness)
meshfuse_tests(vectorize harness)
meshfuse_tests(schedule harness)
meshfuse_tests(lower harness)
meshfuse_tests(codegen harness)
meshfuse_tests(host harness)
meshfuse_tests(fuse harness)
meshfuse_tests(order harness)
meshfuse_tests(peer harness)
meshfuse_tests(attention harness)
meshfuse_tests(derivatives harness)
meshfuse_tests(device device codegen)
meshfuse_tests(comm comm)
meshfuse_tests(report harness)
meshfuse_tests(runtime harness)
if(TARGET meshfuse_command)
  meshfuse_tests(command command_logic)
  meshfuse_tests(released command_logic)
endif()
include(fuzz/Tests.cmake)
include(docs/Tests.cmake)
include(package/Tests.cmake)

# Sources that this configuration may leave out, so that the linter has a command for each.
add_library(other_configurations OBJECT EXCLUDE_FROM_ALL fuzz/program_fuzzer.cpp fuzz/safetensors_fuzzer.cpp
            ../csrc/device/cuda/unavailable.cpp ../csrc/device/cudnn/unavailable.cpp
            ../csrc/comm/nccl/unavailable.cpp)
set_target_properties(other_configurations PROPERTIES UNITY_BUILD OFF)
target_include_directories(other_configurations PRIVATE ../tools/meshfuse)
target_link_libraries(other_configurations PRIVATE meshfuse_runtime)
