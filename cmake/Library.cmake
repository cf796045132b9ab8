include(GNUInstallDirs)

# The shared library is all the layers. Only what include/meshfuse declares is exported.
get_property(layers GLOBAL PROPERTY MESHFUSE_LAYERS)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(meshfuse SHARED ${objects})
add_library(meshfuse::meshfuse ALIAS meshfuse)
target_link_libraries(meshfuse PRIVATE ${layers})  # for the libraries that they need
target_link_options(meshfuse PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
                    "LINKER:-Bsymbolic-functions")
target_include_directories(meshfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(meshfuse PUBLIC dlpack::dlpack)
target_compile_features(meshfuse PUBLIC cxx_std_20)
set_target_properties(meshfuse PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(TARGET meshfuse_mpi)
  add_library(meshfuse::mpi ALIAS meshfuse_mpi)
  target_link_libraries(meshfuse_mpi PUBLIC meshfuse)
  set_target_properties(meshfuse_mpi PROPERTIES EXPORT_NAME mpi)
endif()
