target_compile_definitions(text_test PRIVATE MESHFUSE_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
