# The C++ blocks of docs/api.md, in order, as the body of main().
set(page ${PROJECT_SOURCE_DIR}/docs/api.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REPLACE ";" "<semicolon>" text "${text}")  # which would split CMake's list of blocks
string(REGEX MATCHALL "```cpp\n[^`]*```" blocks "${text}")
string(REGEX REPLACE "```cpp|```;?" "" body "${blocks}")
string(REGEX MATCHALL "#include[^\n]*\n" includes "${body}")
string(REGEX REPLACE "#include[^\n]*\n" "" body "${body}")
string(REPLACE ";" "" includes "${includes}")
string(REPLACE "<semicolon>" ";" body "${body}")
file(CONFIGURE OUTPUT api_page.cpp CONTENT "#undef NDEBUG\n@includes@int main() {@body@}\n" @ONLY)

add_executable(api_page ${CMAKE_CURRENT_BINARY_DIR}/api_page.cpp)
target_link_libraries(api_page PRIVATE meshfuse)
add_test(NAME api_page COMMAND api_page)
