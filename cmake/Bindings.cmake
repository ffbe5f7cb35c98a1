# libfoveal_ffi.so: the core and its bindings. It uses no Python interface, so one build serves every Python.
file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
if(NOT binding_sources)
  return()
endif()

find_package(tvm_ffi CONFIG REQUIRED HINTS ${tvm_ffi_package}/share/cmake/tvm_ffi)
set(FOVEAL_TVM_FFI_LIBRARY "" CACHE FILEPATH "The target's libtvm_ffi.so, when cross-compiling")
if(FOVEAL_TVM_FFI_LIBRARY)
  set_target_properties(tvm_ffi::shared PROPERTIES IMPORTED_LOCATION ${FOVEAL_TVM_FFI_LIBRARY})
endif()

add_library(foveal_ffi MODULE ${binding_sources})
target_link_libraries(foveal_ffi PRIVATE foveal tvm_ffi::header tvm_ffi::shared)
target_include_directories(foveal_ffi PRIVATE src)
target_precompile_headers(foveal_ffi PRIVATE bindings/call.hpp)
# Only the entry points are exported, so that a static libstdc++ is never mixed with that of the process.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: __tvm_ffi_*; local: *; };\n")
target_link_options(foveal_ffi PRIVATE LINKER:--version-script,${PROJECT_BINARY_DIR}/exports.map LINKER:--no-undefined)
set_target_properties(foveal_ffi PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH "$ORIGIN/../../tvm_ffi/lib")

if(SKBUILD AND NOT SKBUILD_STATE STREQUAL "editable")
  install(TARGETS foveal_ffi LIBRARY DESTINATION foveal/lib)
else()
  set_target_properties(foveal_ffi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/foveal/lib)
endif()
