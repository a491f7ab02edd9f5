// radius_search, from a call's inputs to a device.
#pragma once

#include <cmath>

#include "edge_list/op.h"
#include "radius_search/cpu.h"

namespace weightsvc::op {

template <typename Device>
void radius_edges(Call& call) {
  const Input coords = coordinates(call, 0);
  const auto radius = call.scalar<double>(7, "radius");
  if (!(radius >= 0)) refuse("radius must be at least 0, but is ", radius);
  with_type_of<float, double>(coords, [&](auto real) {
    using T = decltype(real);
    SelectKnn<T> search = search_for_edges<T>(call, coords);
    // The radius is exclusive. It is squared before it is rounded, as in torch_cluster.
    search.max_distsq = std::nextafter(static_cast<T>(radius * radius), T{-1});
    call.device<Device>().run(RadiusSearch<T>{search, edge_list(call)});
  });
}

}  // namespace weightsvc::op
