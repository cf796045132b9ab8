find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
find_package(nlohmann_json REQUIRED)
