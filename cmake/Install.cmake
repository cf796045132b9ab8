include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/meshfuse)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/meshfuse TYPE INCLUDE)
install(TARGETS meshfuse EXPORT meshfuseTargets)
install(EXPORT meshfuseTargets NAMESPACE meshfuse:: DESTINATION ${package_folder})
# A file of its own, so that a consumer who does not ask for it needs no MPI.
if(TARGET meshfuse_mpi)
  install(TARGETS meshfuse_mpi EXPORT meshfuseMpiTargets)
  install(EXPORT meshfuseMpiTargets NAMESPACE meshfuse:: DESTINATION ${package_folder})
endif()
if(TARGET meshfuse_command)
  file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(meshfuse_command PROPERTIES INSTALL_RPATH "$ORIGIN/${to_libraries}")
  install(TARGETS meshfuse_command)
endif()

configure_package_config_file(${PROJECT_SOURCE_DIR}/cmake/meshfuseConfig.cmake.in
                              ${PROJECT_BINARY_DIR}/package/meshfuseConfig.cmake INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/meshfuseConfigVersion.cmake
                                 COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME meshfuse-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
include(CPack)
