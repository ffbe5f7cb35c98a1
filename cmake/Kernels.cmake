# Puts the GPU kernels into the library: all as sources for NVRTC, and kernels/builtin/ compiled too.
# The build needs cuda.h and NVRTC, from NVIDIA's wheels or from a toolkit, and links against neither.
# CUDA 12's wheels come first, because a driver for 12 cannot load what NVRTC 13 compiles.
set(cuda_wheels "")
foreach(package cuda_nvrtc cuda_runtime cu13)
  foveal_find_python_package(nvidia.${package} folders)
  list(APPEND cuda_wheels ${folders})
endforeach()
set(cuda_search HINTS ${cuda_wheels} ENV CUDA_HOME PATHS /usr/local/cuda)
find_path(FOVEAL_CUDA_INCLUDE_DIR cuda.h ${cuda_search} PATH_SUFFIXES include)
find_path(FOVEAL_NVRTC_INCLUDE_DIR nvrtc.h ${cuda_search} PATH_SUFFIXES include)
find_library(FOVEAL_NVRTC_LIBRARY NAMES libnvrtc.so.13 libnvrtc.so.12 NAMES_PER_DIR
  ${cuda_search} PATH_SUFFIXES lib lib64)
if(NOT FOVEAL_CUDA_INCLUDE_DIR OR NOT FOVEAL_NVRTC_INCLUDE_DIR OR NOT FOVEAL_NVRTC_LIBRARY)
  message(FATAL_ERROR "foveal needs cuda.h and NVRTC 12.8 or later. Either run\n"
    "  ${Python_EXECUTABLE} -m pip install 'nvidia-cuda-runtime-cu12==12.8.*' 'nvidia-cuda-nvrtc-cu12==12.8.*'\n"
    "or set CUDA_HOME to a CUDA toolkit.")
endif()
cmake_path(GET FOVEAL_NVRTC_LIBRARY PARENT_PATH nvrtc_directory)
include_directories(SYSTEM ${FOVEAL_CUDA_INCLUDE_DIR} ${FOVEAL_NVRTC_INCLUDE_DIR})

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS kernels/*.cuh kernels/*.hpp)
add_custom_command(OUTPUT embedded_sources.cpp
  COMMAND ${CMAKE_COMMAND} -DDIRECTORY=${PROJECT_SOURCE_DIR}/kernels -DOUTPUT=embedded_sources.cpp
    -P ${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake
  DEPENDS ${kernel_sources} cmake/embed_sources.cmake
  VERBATIM)

# The part of the library that the build itself runs.
set(compiler_sources compiler.cpp library.cpp program.cpp)
list(TRANSFORM compiler_sources PREPEND ${PROJECT_SOURCE_DIR}/src/runtime/)
add_library(foveal_compiler OBJECT ${compiler_sources} embedded_sources.cpp)
target_include_directories(foveal_compiler PUBLIC include src)

add_executable(compile_builtins cmake/compile_builtins.cpp)
target_link_libraries(compile_builtins PRIVATE foveal_compiler Threads::Threads ${CMAKE_DL_LIBS})
add_custom_command(OUTPUT builtin_images.cpp
  COMMAND compile_builtins ${nvrtc_directory} builtin_images.cpp
  DEPENDS compile_builtins
  VERBATIM)
