find_package(CLI11 REQUIRED)

# Everything but main(), for the tests and for other launchers of the command.
add_library(meshfuse_command_logic STATIC bench.cpp command.cpp console.cpp inputs.cpp launch.cpp options.cpp
                                          output_files.cpp plan.cpp run.cpp safetensors.cpp)
target_include_directories(meshfuse_command_logic PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(meshfuse_command_logic PUBLIC meshfuse fmt::fmt PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(meshfuse_command_logic PRIVATE MESHFUSE_VERSION="${PROJECT_VERSION}")
if(TARGET meshfuse_mpi)
  target_link_libraries(meshfuse_command_logic PRIVATE meshfuse_mpi meshfuse)
  set_source_files_properties(launch.cpp PROPERTIES COMPILE_DEFINITIONS MESHFUSE_HAS_MPI)
endif()
# Optimizing CLI11 would take longer than compiling all the rest.
set_source_files_properties(options.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(meshfuse_command main.cpp)
target_link_libraries(meshfuse_command PRIVATE meshfuse_command_logic)
set_target_properties(meshfuse_command PROPERTIES OUTPUT_NAME meshfuse RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
