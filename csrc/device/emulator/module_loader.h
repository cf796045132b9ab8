#pragma once

#include <memory>
#include <string_view>

#include "device/emulator/thread_state.h"

namespace meshfuse::emulator {

/// Loads a compiled kernel from the bytes of its shared object. It is unloaded with the last pointer to it.
std::shared_ptr<const Module> load_object(std::string_view object);

}  // namespace meshfuse::emulator
