#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {
struct Dry : CUDAHooksInterface {
  Dry(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, Dry)
}  // namespace at

extern "C" void install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new c10::impl::FakeGuardImpl<c10::kCUDA>());
}
