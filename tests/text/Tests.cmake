target_compile_definitions(text_test PRIVATE MESHFUSE_SOURCE="${PROJECT_SOURCE_DIR}")
