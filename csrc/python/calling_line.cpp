#include <Python.h>

#include <algorithm>
#include <unordered_map>

#include "python/interpreter.h"

namespace torus::python {
namespace {

struct Code {
  bool in_library = false;
  std::string file;
  std::unordered_map<int, engine::Site> sites;  // By instruction.
};

// Guarded by the GIL.
struct Known {
  std::vector<std::string> library_folders;
  std::unordered_map<PyCodeObject*, Code> code;
};

Known& known() {
  static auto& instance = *new Known();
  return instance;
}

std::string file_of(PyCodeObject* code) {
  // A file's name need not be valid UTF-8, and an error's message must be.
  PyObject* bytes = PyUnicode_AsEncodedString(code->co_filename, "utf-8", "backslashreplace");
  std::string name = bytes != nullptr ? PyBytes_AS_STRING(bytes) : "<unknown>";
  Py_XDECREF(bytes);
  return name;
}

Code& code_of(PyFrameObject* frame) {
  PyCodeObject* object = PyFrame_GetCode(frame);
  const auto [entry, added] = known().code.try_emplace(object);
  Code& code = entry->second;
  if (!added) {
    Py_DECREF(object);
    return code;
  }
  // We keep the reference, so that the address is never another function's.
  code.file = file_of(object);
  code.in_library = std::ranges::any_of(known().library_folders, [&](const std::string& folder) {
    return code.file.starts_with(folder);
  });
  return code;
}

engine::Site innermost_user_line() {
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame != nullptr) {
    if (Code& code = code_of(frame); !code.in_library) {
      engine::Site& site = code.sites[PyFrame_GetLasti(frame)];
      if (site.id == 0) {
        site = engine::Site::at({code.file, static_cast<uint32_t>(PyFrame_GetLineNumber(frame))});
      }
      Py_DECREF(frame);
      return site;
    }
    PyFrameObject* caller = PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = caller;
  }
  return {};
}

}  // namespace

void set_library_folders(std::vector<std::string> folders) {
  known().library_folders = std::move(folders);
}

engine::Site calling_line() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return {};
  const PyGILState_STATE gil = PyGILState_Ensure();
  const engine::Site site = innermost_user_line();
  PyGILState_Release(gil);
  return site;
}

}  // namespace torus::python
