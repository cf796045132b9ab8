cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(MESHFUSE_URL)
  include(FetchContent)
  # Laid out like a checkout, so that ccache has already seen every compiler command.
  FetchContent_Declare(meshfuse GIT_REPOSITORY ${MESHFUSE_URL} GIT_TAG main
                       SOURCE_DIR ${PROJECT_BINARY_DIR}/meshfuse BINARY_DIR ${PROJECT_BINARY_DIR}/meshfuse/build)
  FetchContent_MakeAvailable(meshfuse)
else()
  find_package(meshfuse 0.1 REQUIRED OPTIONAL_COMPONENTS mpi)
endif()

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE meshfuse::meshfuse)
if(WITH_MPI)
  target_link_libraries(consumer PRIVATE meshfuse::mpi)
  target_compile_definitions(consumer PRIVATE WITH_MPI)
endif()
