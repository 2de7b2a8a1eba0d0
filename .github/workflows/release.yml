# Publishes the images, the bundle and the Debian package of a tag such as v0.2.0.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    # A bundle needs a glibc as new as its builder's, and the package names its builder's libraries.
    container: debian:12
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the project's version
        run: |
          grep -F "project(nibble VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt ||
            { echo "::error::CMakeLists.txt has another version than the tag"; exit 1; }
      - name: Build the bundle and the package
        run: |
          scripts/setup deploy
          scripts/bundle
          cpack --config build/bundle/CPackConfig.cmake -B dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: |
            dist/*.tar.gz
            dist/*.deb
          if-no-files-found: error

  images:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build and test the images
        run: sudo scripts/test-image --export dist
      - uses: actions/upload-artifact@v4
        with:
          name: images
          path: |
            dist/cpu/image.tar
            dist/gpu/image.tar
          if-no-files-found: error

  # Only this job may write, and it runs none of the project's code.
  publish:
    needs: [packages, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
      - name: Push the images that were tested
        run: |
          name=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy docker-archive:images/gpu/image.tar "docker://$name"
          skopeo copy docker-archive:images/cpu/image.tar "docker://$name-cpu"
      - name: Make the release
        working-directory: packages
        run: |
          sha256sum -- *.tar.gz *.deb >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- *
