cmake_minimum_required(VERSION 3.25)
project(meshfuse VERSION 0.1.0 LANGUAGES C CXX)

option(MESHFUSE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MESHFUSE_INSTALL "Define the install rules and the CPack archive" ${PROJECT_IS_TOP_LEVEL})
option(MESHFUSE_BUILD_PYTHON "Build the Python package, in python/ of the build folder" OFF)
option(MESHFUSE_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)
include(tests/fuzz/Fuzzers.cmake OPTIONAL)

# Each layer may include only those above it.
meshfuse_layer(support)
meshfuse_layer(symbolic USES support)
meshfuse_layer(ir USES symbolic)
meshfuse_layer(ops USES ir)
meshfuse_layer(text USES ops)
meshfuse_layer(reference USES ops)
meshfuse_layer(sharding USES ir)
meshfuse_layer(schedule USES sharding)
meshfuse_layer(lower USES schedule)
meshfuse_layer(codegen USES lower)
meshfuse_layer(device USES support)
meshfuse_layer(comm USES device)
meshfuse_layer(runtime USES text reference codegen comm)

include(cmake/Library.cmake)

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(tools/meshfuse)
  add_subdirectory(examples)
endif()

if(MESHFUSE_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(MESHFUSE_INSTALL)
  include(cmake/Install.cmake)
endif()

if(MESHFUSE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
