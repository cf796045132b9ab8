target_compile_definitions(sharding_test PRIVATE MESHFUSE_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
