#include "links.h"

#include <algorithm>
#include <fstream>
#include <future>
#include <numeric>

#include "engine/disk_cache.h"
#include "events.h"

namespace stand_in {
namespace {

using torus::str;
using torus::pjrt::Buffer;

std::string take_message(const std::filesystem::path& path) {
  const auto end = Clock::now() + std::chrono::seconds(setting("STAND_IN_PATIENCE_SECONDS", 120));
  while (!exists(path)) {
    if (Clock::now() > end) throw Status(PJRT_Error_Code_INTERNAL, "A peer never launched.");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  std::ifstream file(path, std::ios::binary);
  std::string message(std::istreambuf_iterator<char>(file), {});
  remove(path);
  return message;
}

}  // namespace

std::vector<Buffer> run_on_host(const Program& program, int64_t device, int32_t launch_id,
                                const std::vector<const Buffer*>& arguments) {
  std::vector<PJRT_Buffer*> buffers(arguments.size());
  std::ranges::transform(arguments, buffers.begin(), &Buffer::get);
  std::vector<int64_t> spared(arguments.size());
  std::iota(spared.begin(), spared.end(), 0);
  torus::pjrt::Execution execution = program.executable.execute(
      host().devices().at(device), buffers, program.outputs.size(), launch_id, spared);
  execution.done.wait();
  return std::move(execution.outputs);
}

std::vector<Buffer> Links::run(const Program& program, int32_t launch_id,
                               const std::vector<const Buffer*>& arguments) {
  const int64_t round = rounds_[program.devices]++;
  const auto path = [&](int64_t from, int64_t to) {
    return folder_ / str(program.devices, ' ', round, ' ', from, ' ', to);
  };
  const std::string heading = str(launch_id, program.signature);
  std::string message = heading;
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::string bytes(program.parameters[i].bytes(), '\0');
    arguments[i]->read(program.parameters[i].dims.size(), std::as_writable_bytes(std::span(bytes)));
    message += bytes;
  }
  create_directories(folder_);
  for (const int64_t peer : program.devices) {
    torus::require(torus::engine::write_atomically(path(own_, peer), message), "no link");
  }

  std::map<int64_t, std::vector<Buffer>> given;
  for (const int64_t peer : program.devices) {
    const std::string theirs = take_message(path(peer, own_));
    if (!theirs.starts_with(heading)) {
      throw Status(PJRT_Error_Code_INTERNAL, "The core halted: a peer launched another program.");
    }
    const char* data = theirs.data() + heading.size();
    for (const Type& type : program.parameters) {
      given[peer].push_back(host().upload(host().devices().at(peer), type, data));
      data += type.bytes();
    }
  }
  std::map<int64_t, std::future<std::vector<Buffer>>> replicas;
  for (const int64_t peer : program.devices) {
    std::vector<const Buffer*> theirs;
    for (const Buffer& buffer : given[peer]) theirs.push_back(&buffer);
    replicas[peer] =
        std::async(std::launch::async, run_on_host, std::cref(program), peer, launch_id, theirs);
  }
  return replicas.at(own_).get();
}

}  // namespace stand_in
