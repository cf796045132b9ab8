find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/meshfuse)
file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(meshfuse_core NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(meshfuse_core PRIVATE meshfuse fmt::fmt)
target_compile_options(nanobind-static PRIVATE -w)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
set_target_properties(meshfuse_core PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                      INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
# A conda interpreter names the folder of its own libstdc++ in its RPATH, which the loader ignores for a module
# that has a RUNPATH. The system's older one would then be loaded first, and be the one that PyTorch gets.
target_link_options(meshfuse_core PRIVATE LINKER:--disable-new-dtags)
nanobind_add_stub(meshfuse_python MODULE meshfuse._core OUTPUT ${package}/_core.pyi
                  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS meshfuse_core)
add_dependencies(meshfuse_python meshfuse_command)

# With this folder of the build on PYTHONPATH, the package is as if installed, and follows edits.
file(GLOB entries RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/meshfuse CONFIGURE_DEPENDS meshfuse/*.py meshfuse/py.typed)
file(MAKE_DIRECTORY ${package}/bin)
foreach(entry ${entries} torch)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/meshfuse/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/meshfuse ${package}/bin/meshfuse SYMBOLIC)
file(WRITE ${package}.dist-info/METADATA "Metadata-Version: 2.1\nName: meshfuse\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${package}.dist-info/entry_points.txt "[torch_dynamo_backends]\nmeshfuse = meshfuse.torch:backend\n")

if(SKBUILD)
  # A wheel cannot hold links, so versioned names would be copies of the library.
  set_property(TARGET meshfuse PROPERTY VERSION)
  set_property(TARGET meshfuse PROPERTY SOVERSION)
  install(TARGETS meshfuse_core LIBRARY DESTINATION .)
  install(FILES ${package}/_core.pyi DESTINATION .)
endif()
