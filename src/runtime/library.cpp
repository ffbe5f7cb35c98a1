#include "runtime/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <mutex>

#include "foveal/error.hpp"
#include "foveal/runtime.hpp"
#include "runtime/environment.hpp"

namespace foveal {
namespace {

namespace fs = std::filesystem;

std::mutex directories_mutex;

std::vector<fs::path>& added_directories() {
  static std::vector<fs::path> directories;
  return directories;
}

// The folders that are searched before the loader's.
std::vector<fs::path> preferred_directories() {
  std::vector<fs::path> directories;
  if (const auto directory = runtime::environment("FOVEAL_LIBRARY_DIR")) directories.emplace_back(*directory);
  const std::lock_guard lock(directories_mutex);
  directories.insert(directories.end(), added_directories().begin(), added_directories().end());
  return directories;
}

// The place decides before the name does, so that a program for CUDA 12 keeps its own libraries on a machine
// that also has a toolkit for 13.
void* open_first(const std::vector<std::string>& names, const std::string& advice,
                 const std::vector<fs::path>& fallback_directories) {
  std::string failures;
  const auto open_in = [&](const fs::path& directory, int flags = 0) -> void* {
    for (const std::string& name : names) {
      if (void* handle = dlopen((directory / name).c_str(), RTLD_LAZY | RTLD_LOCAL | flags)) return handle;
      const char* reason = dlerror();
      if (flags == 0) failures.append("\n  ").append(reason);
    }
    return nullptr;
  };
  for (const fs::path& directory : preferred_directories()) {
    if (void* handle = open_in(directory)) return handle;
  }
  for (const int flags : {RTLD_NOLOAD, 0}) {
    if (void* handle = open_in({}, flags)) return handle;
  }
  for (const fs::path& directory : fallback_directories) {
    if (void* handle = open_in(directory)) return handle;
  }
  std::string wanted;
  for (const std::string& name : names) wanted.append(wanted.empty() ? "" : " or ").append(name);
  throw RuntimeError("cannot open " + wanted + ". " + advice + failures);
}

}  // namespace

void add_library_directory(const std::string& directory) {
  const std::lock_guard lock(directories_mutex);
  std::vector<fs::path>& directories = added_directories();
  const fs::path path = fs::absolute(directory);
  if (std::find(directories.begin(), directories.end(), path) == directories.end())
    directories.push_back(path);
}

namespace runtime {

Library::Library(const std::string& name, const std::string& advice,
                 const std::vector<fs::path>& fallback_directories)
    : handle_(open_first({name}, advice, fallback_directories)) {}

Library Library::of_toolkit(const std::string& stem, const std::string& need, const std::string& wheel) {
  const std::string advice = need + ", which comes with PyTorch's CUDA builds, in the wheel " + wheel + " (" +
                             wheel + "-cu12 for CUDA 12), or in a CUDA toolkit at CUDA_HOME.";
  const fs::path toolkit = environment("CUDA_HOME").value_or("/usr/local/cuda");
  return Library(open_first({stem + ".13", stem + ".12"}, advice, {toolkit / "lib64"}));
}

fs::path Library::path() const {
  link_map* map = nullptr;
  dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return map->l_name;
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw RuntimeError(path().string() + " is too old: it lacks " + name);
  return address;
}

}  // namespace runtime
}  // namespace foveal
