option(MESHFUSE_WITH_CUDA "Support GPUs where the CUDA Toolkit is found" ON)

find_package(Boost REQUIRED COMPONENTS context)
file(GLOB emulator_sources CONFIGURE_DEPENDS ${folder}/emulator/*.cpp)
target_sources(meshfuse_device PRIVATE ${emulator_sources})
target_link_libraries(meshfuse_device PRIVATE Boost::context ${CMAKE_DL_LIBS})
set_property(SOURCE ${folder}/emulator/host_compiler.cpp PROPERTY COMPILE_DEFINITIONS
             MESHFUSE_HOST_PROCESSOR="${CMAKE_SYSTEM_PROCESSOR}")
meshfuse_embed(meshfuse_device emulator_thread_state ${folder}/emulator/thread_state.h)
meshfuse_embed(meshfuse_device emulator_intrinsics ${folder}/emulator/intrinsics.cuh)
meshfuse_embed(meshfuse_device cuda_intrinsics ${folder}/cuda/intrinsics.cuh)
target_sources(meshfuse_device PRIVATE ${folder}/cuda/unavailable.cpp)
