set(release ${CMAKE_CURRENT_LIST_DIR}/0.1.0)
target_compile_definitions(released_test PRIVATE MESHFUSE_RELEASE_FOLDER="${MESHFUSE_TEST_SOURCE}/tests/released/0.1.0")
target_link_libraries(released_test PRIVATE nlohmann_json::nlohmann_json)

add_test(NAME released_files_are_unedited COMMAND sha256sum --check --strict --quiet SHA256SUMS
         WORKING_DIRECTORY ${release})
add_test(NAME released_command
         COMMAND sh ${release}/command.sh $<TARGET_FILE:meshfuse_command>
                 $<$<TARGET_EXISTS:meshfuse_cuda_headers>:nvrtc> COMMAND_EXPAND_LISTS)

# A new warning must not force an edit. Outside a unity build, the .clang-tidy beside the program applies.
function(released_program name)
  add_executable(released_${name} ${release}/cpp/${name}.cpp)
  target_link_libraries(released_${name} PRIVATE ${ARGN})
  target_compile_options(released_${name} PRIVATE -Wno-error)
  set_target_properties(released_${name} PROPERTIES UNITY_BUILD OFF)
endfunction()

foreach(name api_page devices_page reordered_copy whole_api)
  released_program(${name} meshfuse::meshfuse)
  add_test(NAME released_${name} COMMAND released_${name})
endforeach()
# It tunes a kernel that other tests have too.
set_tests_properties(released_whole_api PROPERTIES ENVIRONMENT MESHFUSE_CACHE_MB=0)

if(TARGET meshfuse_mpi)
  released_program(mpi_header meshfuse::mpi)
  add_test(NAME released_mpi_header COMMAND ${MPIEXEC_EXECUTABLE} -np 2 $<TARGET_FILE:released_mpi_header>)
  set_tests_properties(released_mpi_header PROPERTIES ENVIRONMENT "${LOOPBACK_MPI}" TIMEOUT 120)
endif()

# tools/test_python builds this one, and python/tests/test_released.py runs it.
if(TARGET libtorch)
  released_program(torch_header meshfuse::meshfuse libtorch)
  set_target_properties(released_torch_header PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
