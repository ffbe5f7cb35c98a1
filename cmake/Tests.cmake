# foveal_tests: one GoogleTest program, which may reach the headers in src/.
find_package(GTest REQUIRED)
enable_testing()

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(foveal_tests ${test_sources})
target_include_directories(foveal_tests PRIVATE src kernels)
target_link_libraries(foveal_tests PRIVATE foveal GTest::gmock GTest::gtest_main)
target_precompile_headers(foveal_tests PRIVATE <gmock/gmock.h> <filesystem> <random>)
# Optimising the assertions would take longer than running them.
target_compile_options(foveal_tests PRIVATE -O0)
add_test(NAME foveal_tests COMMAND foveal_tests)
target_compile_definitions(foveal_tests PRIVATE FOVEAL_NVRTC_DIRECTORY="${nvrtc_directory}")
