# Torch's own CMake package would need a CUDA compiler to match, and nothing here is CUDA code.
set(LIBTORCH_ROOT "" CACHE PATH "The folder that holds libtorch's include/ and lib/, such as site-packages/torch")
find_path(libtorch_include ATen/core/Tensor.h HINTS ${LIBTORCH_ROOT}/include NO_CACHE)
find_library(libtorch_library torch HINTS ${LIBTORCH_ROOT}/lib NO_CACHE)
if(NOT libtorch_include OR NOT libtorch_library OR NOT TARGET meshfuse::mpi)
  return()
endif()

cmake_path(GET libtorch_library PARENT_PATH libtorch_folder)
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE ${libtorch_include} ${libtorch_include}/torch/csrc/api/include)
target_link_directories(libtorch INTERFACE ${libtorch_folder})
# No symbol of libtorch.so is used, but loading it is what registers CUDA.
target_link_options(libtorch INTERFACE LINKER:--no-as-needed)
target_link_libraries(libtorch INTERFACE torch torch_cpu c10)

add_executable(train_mlp EXCLUDE_FROM_ALL train_mlp.cpp)
set_target_properties(train_mlp PROPERTIES UNITY_BUILD OFF)  # so that the .clang-tidy here applies
target_link_libraries(train_mlp PRIVATE meshfuse::mpi libtorch)
