#include "runtime/compiler.hpp"

#include <dlfcn.h>
#include <nvrtc.h>

#include <memory>
#include <utility>
#include <vector>

#include "foveal/error.hpp"
#include "foveal/runtime.hpp"
#include "runtime/library.hpp"

namespace foveal::runtime {
namespace {

struct Nvrtc {
  Library library =
      Library::of_toolkit("libnvrtc.so", "GPU kernels are compiled by NVRTC", "nvidia-cuda-nvrtc");
  FOVEAL_IMPORT(nvrtcAddNameExpression);
  FOVEAL_IMPORT(nvrtcCompileProgram);
  FOVEAL_IMPORT(nvrtcCreateProgram);
  FOVEAL_IMPORT(nvrtcDestroyProgram);
  FOVEAL_IMPORT(nvrtcGetCUBIN);
  FOVEAL_IMPORT(nvrtcGetCUBINSize);
  FOVEAL_IMPORT(nvrtcGetErrorString);
  FOVEAL_IMPORT(nvrtcGetLoweredName);
  FOVEAL_IMPORT(nvrtcGetNumSupportedArchs);
  FOVEAL_IMPORT(nvrtcGetPTX);
  FOVEAL_IMPORT(nvrtcGetPTXSize);
  FOVEAL_IMPORT(nvrtcGetProgramLog);
  FOVEAL_IMPORT(nvrtcGetProgramLogSize);
  FOVEAL_IMPORT(nvrtcGetSupportedArchs);
  FOVEAL_IMPORT(nvrtcVersion);

  bool has_own_cache = false;

  Nvrtc() {
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
    const std::string release = std::to_string(major) + "." + std::to_string(minor);
    if (std::pair(major, minor) < std::pair(12, 8)) {
      throw RuntimeError("foveal needs NVRTC 12.8 or later, but " + library.path().string() + " is " +
                         release + ". Install a PyTorch that was built for CUDA 12.8 or later");
    }
    has_own_cache = std::pair(major, minor) >= std::pair(12, 9);
    // NVRTC opens its companion by a bare name, which the loader would not look for beside NVRTC.
    dlopen(library.path().replace_filename("libnvrtc-builtins.so." + release).c_str(),
           RTLD_LAZY | RTLD_LOCAL);
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc functions;
  return functions;
}

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS)
    throw RuntimeError(std::string("NVRTC failed: ") + nvrtc().nvrtcGetErrorString(result));
}

struct DestroyProgram {
  void operator()(nvrtcProgram handle) const { nvrtc().nvrtcDestroyProgram(&handle); }
};

std::unique_ptr<_nvrtcProgram, DestroyProgram> create(const Program& program) {
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const auto& [path, text] : program.files) {
    paths.push_back(path.c_str());
    texts.push_back(text.c_str());
  }
  const std::string source = "#include \"" + program.kernel.header + "\"\n";
  nvrtcProgram handle = nullptr;
  check(nvrtc().nvrtcCreateProgram(&handle, source.c_str(), "kernel.cu", static_cast<int>(paths.size()),
                                   texts.data(), paths.data()));
  return {handle, {}};
}

std::string read_bytes(nvrtcProgram handle, decltype(&nvrtcGetPTXSize) get_size, decltype(&nvrtcGetPTX) get) {
  std::size_t size = 0;
  check(get_size(handle, &size));
  std::string bytes(size, '\0');
  check(get(handle, bytes.data()));
  return bytes;
}

std::string read_text(nvrtcProgram handle, decltype(&nvrtcGetPTXSize) get_size, decltype(&nvrtcGetPTX) get) {
  std::string text = read_bytes(handle, get_size, get);
  std::erase(text, '\0');
  return text;
}

/// Throws if `arch`, such as "sm_90a", is a GPU that this NVRTC has never heard of.
void check_known(const std::string& arch) {
  int count = 0;
  check(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> capabilities(count);
  check(nvrtc().nvrtcGetSupportedArchs(capabilities.data()));
  std::string known;
  for (const int capability : capabilities) {
    const std::string name = "sm_" + std::to_string(capability);
    if (arch == name || arch == name + "a") return;
    known += " " + name;
  }
  throw CompileError("NVRTC " + compiler_version() + " cannot compile for " + arch + ", but only for" +
                     known + "; a newer GPU needs a newer NVRTC, which comes with a newer PyTorch");
}

// nvrtcVersion() stops at the minor version, but a comment in any PTX ends in ", V13.0.88".
std::string query_version() {
  const std::string ptx =
      compile({{"empty.cuh", ""}, "compute_80", {"--no-cache"}, {{"empty.cuh", ""}}}).image;
  const std::size_t marker = ptx.find(", V");
  if (marker == std::string::npos) throw RuntimeError("NVRTC's output does not name its version:\n" + ptx);
  const std::size_t begin = marker + 3;
  return ptx.substr(begin, ptx.find('\n', begin) - begin);
}

}  // namespace

Binary compile(const Program& program) {
  const Nvrtc& api = nvrtc();
  const auto owner = create(program);
  nvrtcProgram handle = owner.get();
  const std::string& expression = program.kernel.expression;
  if (!expression.empty()) check(api.nvrtcAddNameExpression(handle, expression.c_str()));

  const std::string arch_option = "--gpu-architecture=" + program.arch;
  std::vector<const char*> options{arch_option.c_str()};
  for (const std::string& option : program.options) {
    if (option != "--no-cache" || api.has_own_cache) options.push_back(option.c_str());
  }
  const nvrtcResult result =
      api.nvrtcCompileProgram(handle, static_cast<int>(options.size()), options.data());

  Binary binary;
  binary.log = read_text(handle, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
  if (result != NVRTC_SUCCESS) {
    if (program.arch.starts_with("sm_")) check_known(program.arch);
    throw CompileError("cannot compile " +
                       (expression.empty() ? program.kernel.header : program.kernel.name()) + " for " +
                       program.arch + " (" + api.nvrtcGetErrorString(result) + "):\n" + binary.log);
  }
  binary.image = program.arch.starts_with("compute_")
                     ? read_text(handle, api.nvrtcGetPTXSize, api.nvrtcGetPTX)
                     : read_bytes(handle, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
  if (!expression.empty()) {
    const char* symbol = nullptr;
    check(api.nvrtcGetLoweredName(handle, expression.c_str(), &symbol));
    binary.symbol = symbol;
  }
  return binary;
}

const std::string& compiler_version() {
  static const std::string version = query_version();
  return version;
}

}  // namespace foveal::runtime

std::optional<std::string> foveal::nvrtc_version() {
  try {
    return runtime::compiler_version();
  } catch (const RuntimeError&) {
    return std::nullopt;
  }
}
