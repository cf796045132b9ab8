find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(dlpack REQUIRED)
find_package(nlohmann_json REQUIRED)
