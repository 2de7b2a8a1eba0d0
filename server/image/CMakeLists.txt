nibble_library(nibble_image
  SOURCES filter.cc fit.cc image_file.cc jpeg.cc png.cc resize.cc webp.cc
  DEPS nibble_base nibble_seam absl::function_ref hwy::hwy PkgConfig::LIBEXIF
       PkgConfig::LIBJPEG PkgConfig::SPNG PkgConfig::WEBP)
