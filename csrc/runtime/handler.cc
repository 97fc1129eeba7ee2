#include "handler.h"

#include <optional>
#include <stdexcept>

#include "crew.h"
#include "item_job.h"
#include "job.h"
#include "registry.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace jk {
namespace {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const int64_t>;

Span span(Integers values) { return {values.begin(), values.size()}; }

Buffer describe(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), static_cast<int>(buffer.element_type()),
          span(buffer.dimensions())};
}

// `axes` holds the row axes, or for a kernel of items, each buffer's strides along the domain.
std::unique_ptr<Work> make_job(ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                               std::string_view key, Integers shape, Integers axes) {
  const size_t suffix = key.find("+ballast");
  const size_t count = inputs.size() - (suffix != key.npos && !inputs.empty());
  const jk_kernel* const kernel = find_kernel(key.substr(0, suffix));
  if (!kernel) {
    throw std::invalid_argument(
        "its code is not loaded in this process. Lower the function here, or ship it with "
        "jax.export, which needs no kernel");
  }
  if (int(count) != kernel->input_count || int(outputs.size()) != kernel->output_count) {
    throw std::invalid_argument("it takes " + std::to_string(kernel->input_count) +
                                " operands and gives " + std::to_string(kernel->output_count) +
                                " results, but the call has " + std::to_string(count) + " and " +
                                std::to_string(outputs.size()));
  }
  thread_local std::vector<Buffer> buffers;
  buffers.clear();
  for (size_t i = 0; i < count; ++i) {
    buffers.push_back(describe(inputs.get<ffi::AnyBuffer>(i).value()));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    buffers.push_back(describe(*outputs.get<ffi::AnyBuffer>(i).value()));
  }
  if (kernel->run_items)
    return std::make_unique<ItemJob>(*kernel, span(shape), span(axes), buffers);
  return std::make_unique<Job>(*kernel, span(shape), span(axes), buffers);
}

void start(std::unique_ptr<Work> job, ffi::ThreadPool& pool, ffi::Promise promise) {
  int members = Team::useful_members(*job);
  if (members > 1) members = std::min<int64_t>(members, pool.num_threads());
  // Few large items take their turns, and each has all the threads.
  std::optional<Crew> crew;
  if (const int sharers =
          job->sharers() > 1 ? std::min<int64_t>(job->sharers(), pool.num_threads()) : 1;
      sharers > members) {
    crew.emplace(sharers, [&](std::function<void()> helper) { pool.Schedule(std::move(helper)); });
  }
  if (members <= 1 || crew) {
    for (int step = 0; step < job->steps(); ++step) {
      for (int64_t task = 0; task < job->tasks(step); ++task) job->run(step, task);
    }
    crew.reset();
    return promise.SetAvailable();
  }
  const auto team = std::make_shared<Team>(std::move(job), members, [promise](bool ok) mutable {
    ok ? promise.SetAvailable()
       : promise.SetError({ffi::ErrorCode::kResourceExhausted, "jaxkern: no memory for scratch"});
  });
  for (int member = 1; member < members; ++member) {
    pool.Schedule([team, member] { team->work(member); });
  }
  team->work(0);
}

ffi::Future call(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                 std::string_view key, std::string_view name, Integers shape, Integers axes) {
  ffi::Promise promise;
  ffi::Future future(promise);
  const auto fail = [&](ffi::ErrorCode code, const char* cause) {
    promise.SetError({code, "jaxkern cannot run " + std::string(name) + "(): " + cause + "."});
  };
  try {
    start(make_job(inputs, outputs, key, shape, axes), pool, promise);
  } catch (const std::invalid_argument& error) {
    fail(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    fail(ffi::ErrorCode::kResourceExhausted, "there is no memory for its scratch");
  }
  return future;
}

}  // namespace
}  // namespace jk

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxkern_handler, jk::call,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("key")
                                  .Attr<std::string_view>("name")
                                  .Attr<jk::Integers>("shape")
                                  .Attr<jk::Integers>("axes"));
