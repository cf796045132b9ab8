// The stand-in for NVRTC is the real one, except that each cubin carries its source.
#include <dlfcn.h>

#include <string>

#include "stand_ins/cubin.h"
#include "stand_ins/settings.h"

#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): the header's name
  nvrtcProgram real;
  std::string trailer;
};

namespace {

const bool leaves_cubins_blank = stand_in::is_set("blank_cubins");

void* real_function(const char* name) {
  static void* library = dlopen(REAL_NVRTC, RTLD_LAZY);
  return dlsym(library, name);
}
#define REAL(name) reinterpret_cast<decltype(&(name))>(real_function(#name))

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  if (!stand_in::is_set("old")) return REAL(nvrtcVersion)(major, minor);
  *major = 12;
  *minor = 8;
  return NVRTC_SUCCESS;
}
const char* nvrtcGetErrorString(nvrtcResult result) { return REAL(nvrtcGetErrorString)(result); }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char* name, int numHeaders,
                               const char* const* headers, const char* const* includeNames) {
  *prog = new _nvrtcProgram{nullptr, stand_in::kSourceMark + std::string(src) + '\0'};
  return REAL(nvrtcCreateProgram)(&(*prog)->real, src, name, numHeaders, headers, includeNames);
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  const nvrtcResult result = REAL(nvrtcDestroyProgram)(&(*prog)->real);
  delete *prog;
  return result;
}
nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  if (leaves_cubins_blank) return NVRTC_SUCCESS;
  return REAL(nvrtcCompileProgram)(prog->real, numOptions, options);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t* logSizeRet) {
  return REAL(nvrtcGetProgramLogSize)(prog->real, logSizeRet);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char* log) {
  return REAL(nvrtcGetProgramLog)(prog->real, log);
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram prog, size_t* ptxSizeRet) {
  return REAL(nvrtcGetPTXSize)(prog->real, ptxSizeRet);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram prog, char* ptx) { return REAL(nvrtcGetPTX)(prog->real, ptx); }

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  *cubinSizeRet = sizeof(Elf64_Ehdr);
  const nvrtcResult result =
      leaves_cubins_blank ? NVRTC_SUCCESS : REAL(nvrtcGetCUBINSize)(prog->real, cubinSizeRet);
  *cubinSizeRet += prog->trailer.size();
  return result;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) {
  const Elf64_Ehdr blank{.e_shoff = sizeof blank};
  if (leaves_cubins_blank) std::memcpy(cubin, &blank, sizeof blank);
  const nvrtcResult result = leaves_cubins_blank ? NVRTC_SUCCESS : REAL(nvrtcGetCUBIN)(prog->real, cubin);
  if (result == NVRTC_SUCCESS) prog->trailer.copy(cubin + stand_in::cubin_bytes(cubin), prog->trailer.size());
  return result;
}
