# The scripts in this folder run these programs, which print JSON.
function(meshfuse_benchmark name)
  add_executable(${name} programs/${name}.cpp)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_link_libraries(${name} PRIVATE ${ARGN} fmt::fmt)
  add_dependencies(benchmarks ${name})
endfunction()

add_compile_options(-O1)
add_library(c_interface MODULE programs/c_interface.cpp)
target_link_libraries(c_interface PRIVATE meshfuse fmt::fmt)
add_custom_target(benchmarks DEPENDS c_interface)

meshfuse_benchmark(beside_copy meshfuse)
meshfuse_benchmark(emulator_rate meshfuse)
meshfuse_benchmark(planning_time meshfuse)
meshfuse_benchmark(kernel_facts meshfuse_runtime)
if(TARGET meshfuse_cuda_headers)
  # Calls go through the shared library as a user's do; the layer supplies the raw driver.
  meshfuse_benchmark(host_overhead meshfuse meshfuse_device meshfuse_cuda_headers)
endif()
if(TARGET stand_ins)
  add_dependencies(benchmarks stand_ins)
endif()
