cmake_minimum_required(VERSION 3.24)
project(torus LANGUAGES CXX)

option(TORUS_EXTENSION "Build the PyTorch extension" ON)
option(TORUS_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${TORUS_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Asks build_support/locate.py for one fact about the installed packages.
function(locate variable fact)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/build_support/locate.py ${fact}
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# The layers that know nothing of PyTorch. An object library, since lowerings register themselves
# and a linker would drop them from an archive.
locate(PJRT_DIR pjrt-dir)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     csrc/base/*.cpp csrc/pjrt/*.cpp csrc/ir/*.cpp csrc/ops/*.cpp csrc/engine/*.cpp)
add_library(torus_core OBJECT ${core_sources})
target_include_directories(torus_core PUBLIC csrc)
target_include_directories(torus_core SYSTEM PUBLIC ${PJRT_DIR}/include)
target_link_libraries(torus_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(TORUS_EXTENSION)
  # Not find_package(Torch): for a CUDA build of torch, that demands a CUDA toolkit.
  locate(TORCH_DIR torch-dir)
  locate(TORCH_VERSION torch-version)
  file(GLOB extension_sources CONFIGURE_DEPENDS csrc/aten/*.cpp csrc/python/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${extension_sources})
  target_include_directories(_C SYSTEM PRIVATE ${TORCH_DIR}/include)
  target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS)
  target_link_directories(_C PRIVATE ${TORCH_DIR}/lib)
  # No run path is needed: `import torch` has loaded these before us.
  target_link_libraries(_C PRIVATE torus_core c10 torch_cpu torch_python)
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)

  file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH_VERSION = \"${TORCH_VERSION}\"\n")
  install(TARGETS _C DESTINATION torch_torus)
  install(FILES ${PROJECT_BINARY_DIR}/_built_for.py DESTINATION torch_torus)
endif()

find_package(GTest QUIET)
if(GTest_FOUND)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(torus_tests EXCLUDE_FROM_ALL ${test_sources})
  target_compile_definitions(torus_tests PRIVATE TORUS_CPU_PLUGIN="${PJRT_DIR}/xla_cpu_pjrt.so")
  target_link_libraries(torus_tests PRIVATE torus_core GTest::gmock GTest::gtest_main)
endif()
