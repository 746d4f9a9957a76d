#include "chip.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/hash.h"
#include "base/tiles.h"

namespace stand_in {
namespace {

using torus::str;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path root() { return variable("STAND_IN_ROOT"); }

/// Returns its number on the host.
int64_t take_chip() {
  const bool is_alone = variable("TPU_PROCESS_ADDRESSES").empty();
  for (const std::string name : {"CHIPS_PER_PROCESS", "CHIPS_PER_HOST", "PROCESS", "HOST"}) {
    const std::string bounds = variable(str("TPU_", name, "_BOUNDS").c_str());
    if (bounds != "1,1,1" && (is_alone || name.starts_with("CHIPS"))) {
      throw Status(PJRT_Error_Code_FAILED_PRECONDITION, str("TPU_", name, "_BOUNDS is ", bounds));
    }
  }
  if (variable("ALLOW_MULTIPLE_LIBTPU_LOAD") != "1") {
    throw Status(PJRT_Error_Code_ABORTED, "The lock file is in use.");
  }
  const int64_t number = setting("TPU_VISIBLE_CHIPS", setting("TPU_VISIBLE_DEVICES", 0));
  const std::filesystem::path node = root() / str("dev/vfio/", number);
  const int file = ::open(node.c_str(), O_RDWR | O_CLOEXEC | O_NOCTTY);
  if (file >= 0 && flock(file, LOCK_EX | LOCK_NB) == 0) return number;
  close(file);
  throw Status(PJRT_Error_Code_FAILED_PRECONDITION,
               str("open(", node.string(), "): Device or resource busy"));
}

void check_arguments(const Program& program, const std::vector<ArrayRef>& arguments) {
  if (!std::ranges::equal(arguments, program.parameters, {}, &Array::type)) {
    throw Status(PJRT_Error_Code_INVALID_ARGUMENT, "The arguments do not fit " + program.signature);
  }
  for (const ArrayRef& argument : arguments) argument->check_alive();
}

}  // namespace

void Array::check_alive() const {
  if (is_donated) throw Status(PJRT_Error_Code_INVALID_ARGUMENT, "The buffer has been donated.");
}

Chip& Chip::open() {
  static Chip& chip = *new Chip();
  return chip;
}

Chip::Chip()
    : number_(take_chip()),
      id_(setting("CLOUD_TPU_TASK_ID", 0)),
      links_(root() / "links" / torus::Digest::of(variable("TPU_PROCESS_ADDRESSES")).hex(), id_) {}

torus::pjrt::Options Chip::attributes() const {
  return {{"coords", std::vector<int64_t>{id_ / 2, id_ % 2, 0}},
          {"core_on_chip", int64_t{0}},
          {"chip", number_},
          {"bytes_in_use", bytes_in_use_.load()},
          {"uploads", uploads_.load()},
          {"reads", reads_.load()},
          {"late_reads", late_reads_.load()},
          {"launches", launches_.load()},
          {"busy_nanoseconds", busy_nanoseconds_.load()}};
}

std::shared_ptr<const void> Chip::allocate(int64_t bytes) {
  if ((bytes_in_use_ += bytes) > limit_) {
    bytes_in_use_ -= bytes;
    throw Status(
        PJRT_Error_Code_RESOURCE_EXHAUSTED,
        str("Attempting to allocate ", bytes, " bytes, with ", limit_ - bytes_in_use_, " free."));
  }
  return {this, [bytes](Chip* chip) { chip->bytes_in_use_ -= bytes; }};
}

ArrayRef Chip::upload(const Type& type, const void* data) {
  const auto end = Clock::now() + transfer_delay_;
  const int64_t bytes = row_major_tiled_bytes(type);
  if (bytes_in_use_ + bytes > limit_) core_.drain();
  auto array = std::make_shared<Array>(type, allocate(bytes), std::make_shared<Promise>());
  array->contents = host().upload(host().devices().at(id_), type, data);
  array->ready->settle({});
  ++uploads_;
  // The caller pays all of it, which is the worst that a runtime could do.
  while (Clock::now() < end) std::this_thread::yield();
  return array;
}

PromiseRef Chip::read(const ArrayRef& array, bool has_layout, std::span<std::byte> destination) {
  array->check_alive();
  if (!has_layout && array->type.dims.size() > 1) {
    throw Status(PJRT_Error_Code_INVALID_ARGUMENT, "This would come in the device's own order.");
  }
  ++reads_;
  late_reads_ += array->ready->is_settled() ? 1 : 0;
  auto arrived = std::make_shared<Promise>();
  array->ready->then([=, this](const Outcome& outcome) {
    transfers_.add([=, due = Clock::now() + transfer_delay_] {
      if (!outcome) array->contents.read(array->type.dims.size(), destination);
      std::this_thread::sleep_until(due);
      arrived->settle(outcome);
    });
  });
  return arrived;
}

std::vector<ArrayRef> Chip::execute(const ProgramRef& program,
                                    const std::vector<ArrayRef>& arguments,
                                    std::span<const int64_t> spared, int32_t launch_id) {
  check_arguments(*program, arguments);
  std::vector<ArrayRef> donors(program->outputs.size());
  for (int64_t i = 0; i < std::ssize(arguments); ++i) {
    if (program->donated_to[i] < 0 || std::ranges::count(spared, i) > 0) continue;
    if (std::ranges::count(arguments, arguments[i]) > 1) {
      throw Status(PJRT_Error_Code_INVALID_ARGUMENT, "A donated buffer is passed twice.");
    }
    donors[program->donated_to[i]] = arguments[i];
  }
  std::vector<ArrayRef> outputs;
  const auto done = std::make_shared<Promise>();
  for (const Type& type : program->outputs) {
    const ArrayRef& donor = donors[outputs.size()];
    const int64_t bytes = row_major_tiled_bytes(type);
    if (!donor && bytes_in_use_ + bytes > limit_) core_.drain();
    outputs.push_back(std::make_shared<Array>(type, donor ? donor->memory : allocate(bytes), done));
  }
  for (const ArrayRef& donor : donors) {
    if (donor) donor->is_donated = true;
  }
  core_.add([=, this, held = arguments, made = outputs]() mutable {
    const auto start = Clock::now();
    const Outcome outcome = run(*program, held, made, launch_id);
    std::this_thread::sleep_until(start + launch_delay_);
    busy_nanoseconds_ += (Clock::now() - start).count();
    held.clear();
    made.clear();
    done->settle(outcome);
  });
  return outputs;
}

Outcome Chip::run(const Program& program, const std::vector<ArrayRef>& arguments,
                  const std::vector<ArrayRef>& outputs, int32_t launch_id) {
  if (++launches_ >= halting_launch_) return Status(PJRT_Error_Code_INTERNAL, "The core halted.");
  std::vector<const torus::pjrt::Buffer*> buffers;
  for (const ArrayRef& argument : arguments) {
    if (Outcome failure = argument->ready->wait()) return failure;
    buffers.push_back(&argument->contents);
  }
  try {
    const auto temporaries = allocate(program.temporary_bytes);
    auto results = program.devices.size() > 1 ? links_.run(program, launch_id, buffers)
                                              : run_on_host(program, id_, launch_id, buffers);
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i]->contents = std::move(results[i]);
    return std::nullopt;
  } catch (const Status& status) {
    return status;
  } catch (const std::exception& error) {
    return Status(PJRT_Error_Code_INTERNAL, error.what());
  }
}

}  // namespace stand_in
