if(TARGET stand_in_cudnn)
  target_sources(attention_test PRIVATE attention/cudnn/kept_plans_test.cpp)
  target_link_libraries(attention_test PRIVATE meshfuse_cuda_headers)
  add_dependencies(attention_test stand_ins)
  add_test(NAME attention_on_stand_ins COMMAND attention_test --gtest_filter=FusedAttention.*:CudnnPlans.*)
  set_tests_properties(attention_on_stand_ins PROPERTIES ENVIRONMENT "${STAND_INS};MESHFUSE_TEST_DEVICE=cuda" TIMEOUT 600)
  # A process of its own, since a device keeps the cuDNN that it has loaded.
  add_test(NAME attention_with_an_old_cudnn COMMAND attention_test --gtest_filter=OldCudnn.*)
  set_tests_properties(attention_with_an_old_cudnn PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED
                       ENVIRONMENT "${STAND_INS};MESHFUSE_TEST_DEVICE=cuda;MESHFUSE_STAND_IN=old_cudnn")
endif()
