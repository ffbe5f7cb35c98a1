// Run by the build: compiles kernels/builtin/, and writes the images as a C++ file.
#include <exception>
#include <fstream>
#include <iostream>
#include <string>

#include "foveal/runtime.hpp"
#include "runtime/compiler.hpp"

namespace {

// Writes a block that returns the image for `arch`.
void write_image(std::ostream& output, const std::string& arch) {
  const foveal::runtime::Binary binary =
      foveal::runtime::compile(foveal::runtime::make_program({"builtin/all.cuh", ""}, arch));
  output << "{ alignas(16) static const char image[] = \"" << std::oct;
  for (const unsigned char byte : binary.image) output << '\\' << int{byte};
  output << std::dec << "\"; return image; }\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: compile_builtins NVRTC_DIRECTORY OUTPUT");
  foveal::add_library_directory(argv[1]);

  std::ofstream output;
  output.exceptions(std::ios::failbit | std::ios::badbit);
  output.open(argv[2]);
  output << "#include \"runtime/memory_back_ends.hpp\"\n\n"
         << "const char* foveal::runtime::builtin_compiler_version() { return \""
         << foveal::runtime::compiler_version() << "\"; }\n\n"
         << "const char* foveal::runtime::builtin_image(int compute_capability) {\n";
  // Machine code runs on every GPU of its major version, and the driver compiles the PTX for any from Ampere
  // on.
  for (const int major : {8, 9, 10, 12}) {
    output << "if (compute_capability / 10 == " << major << ") ";
    write_image(output, "sm_" + std::to_string(10 * major));
  }
  write_image(output, "compute_80");
  output << "}\n";
  output.close();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
