option(MESHFUSE_WITH_NCCL "Support NCCL where its header is found" ON)
option(MESHFUSE_WITH_MPI "Build meshfuse::mpi where MPI is found" ON)

target_sources(meshfuse_comm PRIVATE ${folder}/nccl/unavailable.cpp)

if(MESHFUSE_WITH_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(MPI_C_FOUND)
  add_library(meshfuse_mpi STATIC ${folder}/mpi/connect.cpp)
  target_include_directories(meshfuse_mpi PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(meshfuse_mpi PUBLIC MPI::MPI_C)
  # MPI's C++ bindings are obsolete, and would need another library.
  target_compile_definitions(meshfuse_mpi PUBLIC OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
else()
  message(STATUS "meshfuse: building without MPI")
endif()
