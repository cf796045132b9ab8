target_link_libraries(meshfuse_runtime PUBLIC dlpack::dlpack PRIVATE nlohmann_json::nlohmann_json)
