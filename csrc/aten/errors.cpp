#include "aten/errors.h"

#include <c10/util/Exception.h>

namespace torus::aten {

void raise(const Error& error) {
  switch (error.kind()) {
    case ErrorKind::kIndex:
      C10_THROW_ERROR(IndexError, error.what());
    case ErrorKind::kNotImplemented:
      C10_THROW_ERROR(NotImplementedError, error.what());
    case ErrorKind::kOutOfMemory:
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    default:
      C10_THROW_ERROR(Error, error.what());
  }
}

}  // namespace torus::aten
