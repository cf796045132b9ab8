set(consumer_options -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_BUILD_TYPE=${CMAKE_BUILD_TYPE}
                     -DWITH_MPI=$<TARGET_EXISTS:meshfuse_mpi>)
add_test(NAME package_git COMMAND ${CMAKE_CURRENT_LIST_DIR}/from_git.sh ${PROJECT_SOURCE_DIR} ${consumer_options}
                                  -DMESHFUSE_WERROR=${MESHFUSE_WERROR} -DCMAKE_UNITY_BUILD=${CMAKE_UNITY_BUILD})
set_tests_properties(package_git PROPERTIES ENVIRONMENT "${LOOPBACK_MPI}")
if(MESHFUSE_INSTALL)
  add_test(NAME package_archive COMMAND ${CMAKE_CURRENT_LIST_DIR}/from_archive.sh ${PROJECT_SOURCE_DIR}
                                        ${PROJECT_BINARY_DIR} ${consumer_options})
  set_tests_properties(package_archive PROPERTIES ENVIRONMENT "${LOOPBACK_MPI}")
endif()

# Only so that the linter sees it.
add_executable(package_consumer EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/consumer/consumer.cpp)
target_link_libraries(package_consumer PRIVATE meshfuse)
