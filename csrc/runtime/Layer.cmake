target_include_directories(meshfuse_runtime SYSTEM PUBLIC ${DLPACK_INCLUDE_DIR})
target_link_libraries(meshfuse_runtime PRIVATE nlohmann_json::nlohmann_json)
