target_compile_definitions(sharding_test PRIVATE MESHFUSE_EXAMPLES="${MESHFUSE_TEST_SOURCE}/examples")
