target_compile_definitions(text_test PRIVATE MESHFUSE_SOURCE="${MESHFUSE_TEST_SOURCE}")
