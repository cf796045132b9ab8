# The differential fuzzer. It is one translation unit, which builds several times faster.
set(parts attention_ops check conditions draft external_ops generator local_code moving_ops placements pointwise_ops
    reducing_ops sharded_layers shrink)
list(TRANSFORM parts REPLACE ".+" "fuzz/\\0.cpp")
add_library(meshfuse_random_programs STATIC ${parts})
set_target_properties(meshfuse_random_programs PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(meshfuse_random_programs PUBLIC meshfuse_harness)
add_executable(random_programs fuzz/main.cpp)
target_link_libraries(random_programs PRIVATE meshfuse_random_programs)

add_executable(generator_test fuzz/generator_test.cpp)
target_link_libraries(generator_test PRIVATE meshfuse_random_programs GTest::gmock GTest::gtest_main)
add_test(NAME fuzz_generator COMMAND generator_test)

file(GLOB kept_cases CONFIGURE_DEPENDS fuzz/cases/*.fusion)
add_test(NAME fuzz_cases COMMAND random_programs replay ${kept_cases})
add_test(NAME fuzz_run COMMAND random_programs run 0 50 5)
add_test(NAME fuzz_large COMMAND random_programs large 0 12 4)
add_test(NAME fuzz_layers COMMAND random_programs layers 0 16 8)
set_tests_properties(fuzz_layers PROPERTIES FAIL_REGULAR_EXPRESSION " 0 with two streams| 0 with grouped")
add_test(NAME fuzz_peers COMMAND random_programs peers 0 24 6)
set_tests_properties(fuzz_peers PROPERTIES FAIL_REGULAR_EXPRESSION " 0 with kernels among peers")
add_test(NAME fuzz_grad COMMAND random_programs grad 0 16 8)
add_test(NAME fuzz_plan COMMAND random_programs plan 0 500)
