#include <Python.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>

#include "base/error.h"
#include "python/interpreter.h"

// The layout of frames is private to each version of Python. Later ones take the GIL for each op.
#define TORUS_KNOWS_FRAMES (PY_VERSION_HEX < 0x03100000)

#if TORUS_KNOWS_FRAMES
#define Py_BUILD_CORE  // NOLINT(readability-identifier-naming)
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE
#endif

#if PY_VERSION_HEX < 0x030C0000
// NOLINTBEGIN(readability-identifier-naming): these are their names from Python 3.12 on.
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
// NOLINTEND(readability-identifier-naming)
#endif

namespace torus::python {
namespace {

/// Belongs to a code object, and dies with it. Guarded by the GIL.
struct Code {
  bool in_library = false;
  std::string file;
  std::vector<engine::Site> sites;  // By instruction.
  Lines origins;                    // If the code is generated.
};

/// Guarded by the GIL.
std::vector<std::string>& library_folders() {
  static auto& instance = *new std::vector<std::string>();
  return instance;
}

/// After each, an address that a thread has seen may be another function's.
std::atomic<uint64_t> deaths_of_code = 0;

void forget_code(void* attached) {
  const std::unique_ptr<Code> code(static_cast<Code*>(attached));
  if (!code) return;
  ++deaths_of_code;
  for (const engine::Site site : code->sites) site.release();
}

std::string text_of(PyObject* string) {
  // A file's name need not be valid UTF-8, and an error's message must be.
  PyObject* bytes = PyUnicode_AsEncodedString(string, "utf-8", "backslashreplace");
  std::string name = bytes != nullptr ? PyBytes_AS_STRING(bytes) : "<unknown>";
  Py_XDECREF(bytes);
  return name;
}

Code& code_of(PyObject* object) {
  static const Py_ssize_t slot = PyUnstable_Eval_RequestCodeExtraIndex(forget_code);
  void* attached = nullptr;
  if (PyUnstable_Code_GetExtra(object, slot, &attached) == 0 && attached != nullptr) {
    return *static_cast<Code*>(attached);
  }
  auto code = std::make_unique<Code>();
  code->file = text_of(reinterpret_cast<PyCodeObject*>(object)->co_filename);
  code->in_library = std::ranges::any_of(
      library_folders(), [&](const std::string& folder) { return code->file.starts_with(folder); });
  require(PyUnstable_Code_SetExtra(object, slot, code.get()) == 0,
          "Python has no room left for notes on its code objects");
  return *code.release();
}

#if TORUS_KNOWS_FRAMES
#if PY_VERSION_HEX < 0x030D0000
_PyInterpreterFrame* innermost_frame(const PyThreadState& thread) {
  return thread.cframe->current_frame;
}
const void* code_in(_PyInterpreterFrame& frame) { return frame.f_code; }
const void* instruction_in(const _PyInterpreterFrame& frame) { return frame.prev_instr; }
#else
_PyInterpreterFrame* innermost_frame(const PyThreadState& thread) { return thread.current_frame; }
const void* code_in(_PyInterpreterFrame& frame) { return _PyFrame_GetCode(&frame); }
const void* instruction_in(const _PyInterpreterFrame& frame) { return frame.instr_ptr; }
#endif

/// What one thread has learned of an address: that of a library's code, or of a user's instruction.
struct Sighting {
  const void* address = nullptr;
  uint64_t deaths = 0;
  engine::Site site;

  bool is_of(const void* other) const {
    return address == other && deaths == deaths_of_code.load(std::memory_order_relaxed);
  }
};

Sighting& sighting_of(const void* address) {
  thread_local std::array<Sighting, 2039> sightings;
  return sightings[reinterpret_cast<uintptr_t>(address) % sightings.size()];
}

// Only its own thread changes a stack of frames, so this needs no GIL.
std::optional<engine::Site> line_seen_before(const PyThreadState& thread) {
  for (auto* frame = innermost_frame(thread); frame != nullptr; frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;  // Such as the interpreter's own.
    if (sighting_of(code_in(*frame)).is_of(code_in(*frame))) continue;
    const Sighting& seen = sighting_of(instruction_in(*frame));
    return seen.is_of(instruction_in(*frame)) ? std::optional(seen.site) : std::nullopt;
  }
  return engine::Site();
}

void note_user_line(const PyFrameObject& frame, engine::Site site) {
  const void* instruction = instruction_in(*frame.f_frame);
  sighting_of(instruction) = {instruction, deaths_of_code, site};
}

void note_library(const PyCodeObject* code) { sighting_of(code) = {code, deaths_of_code}; }
#else
std::optional<engine::Site> line_seen_before(const PyThreadState& /*thread*/) { return {}; }
void note_user_line(const PyFrameObject& /*frame*/, engine::Site /*site*/) {}
void note_library(const PyCodeObject* /*code*/) {}
#endif

engine::Site site_in(const Code& code, const PyCodeObject& object, int line, size_t instruction) {
  // Layers that repeat in a graph share their sites, and so their recipes.
  if (const auto origin = code.origins.find(line); origin != code.origins.end()) {
    return engine::Site::at({origin->second.first, origin->second.second});
  }
  return engine::Site::at({code.file, static_cast<uint32_t>(line), text_of(object.co_qualname)},
                          static_cast<uint32_t>(instruction));
}

engine::Site innermost_user_line() {
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame != nullptr) {
    PyCodeObject* object = PyFrame_GetCode(frame);
    Py_DECREF(object);  // The frame keeps it.
    if (Code& code = code_of(reinterpret_cast<PyObject*>(object)); !code.in_library) {
      const size_t instruction = std::max(PyFrame_GetLasti(frame), 0) / 2;
      if (instruction >= code.sites.size()) code.sites.resize(instruction + 1);
      if (code.sites[instruction].id == 0) {
        code.sites[instruction] = site_in(code, *object, PyFrame_GetLineNumber(frame), instruction);
      }
      const engine::Site site = code.sites[instruction];
      note_user_line(*frame, site);
      Py_DECREF(frame);
      return site;
    }
    note_library(object);
    PyFrameObject* caller = PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = caller;
  }
  return {};
}

}  // namespace

void set_library_folders(std::vector<std::string> folders) {
  library_folders() = std::move(folders);
}

void set_lines(PyObject* code, const Lines& lines) {
  for (const auto& [line, origin] : lines) code_of(code).origins[line] = origin;
}

engine::Site calling_line() {
  const PyThreadState* thread = Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
  if (thread == nullptr) return {};
  if (const auto site = line_seen_before(*thread)) return *site;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const engine::Site site = innermost_user_line();
  PyGILState_Release(gil);
  return site;
}

}  // namespace torus::python
