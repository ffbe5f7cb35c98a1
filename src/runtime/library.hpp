// Shared libraries that are opened on first use, so that foveal loads on a machine without them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace foveal::runtime {

/// An open library. It stays loaded until the process ends.
class Library {
 public:
  /// Opens the file `name` from the first place that has it: the folders given to add_library_directory(),
  /// the libraries already loaded, the loader's search path, then `fallback_directories`.
  /// Throws RuntimeError, ending in `advice`, if none does.
  Library(const std::string& name, const std::string& advice,
          const std::vector<std::filesystem::path>& fallback_directories = {});

  /// A library of the CUDA toolkit, such as "libnvrtc.so", from the first place that has it for CUDA 13
  /// or 12. If it is missing, the error states the `need` and names the `wheel`.
  static Library of_toolkit(const std::string& stem, const std::string& need, const std::string& wheel);

  /// Throws RuntimeError if the library lacks the function.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

  std::filesystem::path path() const;

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* symbol(const char* name) const;

  void* handle_ = nullptr;
};

}  // namespace foveal::runtime

/// Declares a member that points to a function of the member `library`, with its name and type. The name may
/// be a macro that adds a version, as many in cuda.h are.
#define FOVEAL_IMPORT(name) FOVEAL_IMPORT_EXPANDED(name)
#define FOVEAL_IMPORT_EXPANDED(name) decltype(::name)* const name = library.function<decltype(::name)>(#name)
