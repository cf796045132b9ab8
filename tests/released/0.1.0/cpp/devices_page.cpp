// The C++ blocks of docs/devices.md.

#undef NDEBUG
#include <meshfuse/device.h>

int main() {
  auto device = meshfuse::Device::open();  // a GPU if there is one, else the emulator
  auto checker = meshfuse::Device::open({.kind = meshfuse::DeviceKind::Emulator, .arch = "sm_100"});
}
