# libFuzzer targets for the three readers. The option instruments the whole build, so give it a folder of its own.
option(MESHFUSE_FUZZERS "Build the libFuzzer targets (needs Clang)" OFF)
if(NOT MESHFUSE_FUZZERS)
  return()
endif()

add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)

add_executable(program_fuzzer ${CMAKE_CURRENT_LIST_DIR}/program_fuzzer.cpp)
add_executable(safetensors_fuzzer ${CMAKE_CURRENT_LIST_DIR}/safetensors_fuzzer.cpp tools/meshfuse/safetensors.cpp)
target_include_directories(safetensors_fuzzer PRIVATE tools/meshfuse)
target_link_libraries(program_fuzzer PRIVATE meshfuse_text -fsanitize=fuzzer)
target_link_libraries(safetensors_fuzzer PRIVATE meshfuse_reference nlohmann_json::nlohmann_json -fsanitize=fuzzer)

add_executable(link_model_fuzzer ${CMAKE_CURRENT_LIST_DIR}/link_model_fuzzer.cpp csrc/report/link_file.cpp)
target_link_libraries(link_model_fuzzer PRIVATE meshfuse_cost nlohmann_json::nlohmann_json -fsanitize=fuzzer)
