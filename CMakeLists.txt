cmake_minimum_required(VERSION 3.24)
project(torus LANGUAGES CXX)

option(TORUS_EXTENSION "Build the PyTorch extension" ON)
option(TORUS_UNITY "Compile by folder: faster from cold, and slower after a small change" ON)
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
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "Torus needs xxhash.h, of xxHash 0.8 or later. Install it with "
                      "`apt-get install libxxhash-dev` or `dnf install xxhash-devel`.")
endif()

# Asks build_support/locate.py for one fact about the installed packages.
function(locate variable fact)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/build_support/locate.py ${fact}
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# Headers take most of each file's time, for the compiler and for clang-tidy.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TORUS_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(folder ${ARGN})
    file(GLOB sources ${folder}/*.cpp)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

# The layers that know nothing of PyTorch. An object library, since lowerings register themselves
# and a linker would drop them from an archive.
locate(PJRT_DIR pjrt-dir)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     csrc/base/*.cpp csrc/pjrt/*.cpp csrc/ir/*.cpp csrc/bounds/*.cpp csrc/ops/*.cpp
     csrc/engine/*.cpp csrc/collectives/*.cpp)
add_library(torus_core OBJECT ${core_sources})
compile_by_folder(torus_core csrc/pjrt csrc/ir csrc/bounds csrc/ops csrc/ops/lowerings csrc/engine
                  csrc/collectives)
# GCC lets only a main file use anonymous types in a named one.
set_source_files_properties(csrc/pjrt/profiler.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(torus_core PUBLIC csrc)
target_include_directories(torus_core SYSTEM PUBLIC ${PJRT_DIR}/include PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(torus_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(TORUS_EXTENSION)
  # Not find_package(Torch): for a CUDA build of torch, that demands a CUDA toolkit.
  locate(TORCH_DIR torch-dir)
  locate(TORCH_VERSION torch-version)
  if(NOT TORCH_VERSION MATCHES "^2\\.16\\.")
    message(FATAL_ERROR "Torus needs torch 2.16, and this is ${TORCH_VERSION}. First run "
                        "`pip install 'torch==2.16.*'`.")
  endif()
  file(GLOB extension_sources CONFIGURE_DEPENDS
       csrc/aten/*.cpp csrc/distributed/*.cpp csrc/python/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${extension_sources})
  target_include_directories(_C SYSTEM PRIVATE ${TORCH_DIR}/include ${TORCH_DIR}/include/kineto)
  target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS)
  compile_by_folder(_C csrc/aten csrc/distributed csrc/python)
  set_source_files_properties(csrc/aten/profiler.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                              COMPILE_DEFINITIONS "USE_KINETO;FMT_HEADER_ONLY")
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
  compile_by_folder(torus_tests tests/cpp)
  target_compile_definitions(torus_tests PRIVATE TORUS_CPU_PLUGIN="${PJRT_DIR}/xla_cpu_pjrt.so")
  target_link_libraries(torus_tests PRIVATE torus_core GTest::gmock GTest::gtest_main)
  file(GLOB stand_in_sources CONFIGURE_DEPENDS tests/stand_in/*.cpp)
  add_library(stand_in MODULE EXCLUDE_FROM_ALL ${stand_in_sources})
  compile_by_folder(stand_in tests/stand_in)
  target_compile_definitions(stand_in PRIVATE TORUS_CPU_PLUGIN="${PJRT_DIR}/xla_cpu_pjrt.so")
  target_link_libraries(stand_in PRIVATE torus_core)
  # tests/test_profiler.py builds its own copy. This tells clang-tidy how.
  add_library(profiled_plugin MODULE EXCLUDE_FROM_ALL tests/profiled_plugin.cpp)
  target_compile_definitions(profiled_plugin PRIVATE TORUS_CPU_PLUGIN="${PJRT_DIR}/xla_cpu_pjrt.so")
  target_include_directories(profiled_plugin SYSTEM PRIVATE ${PJRT_DIR}/include)
endif()
