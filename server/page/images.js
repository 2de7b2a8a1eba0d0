// Images in the page. Each is a file's name and its content as a data: URL.

const MAX_BYTES = 24 << 20; // In base64, more would not fit a request.

export function thumbnail({ name, url }) {
  return Object.assign(new Image(), { src: url, alt: name });
}

function readUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// The images that will go with the next question. A click on one removes it.
export class Attachments {
  #view;
  #images = new Set();

  constructor(view) {
    this.#view = view;
  }

  get isEmpty() {
    return this.#images.size === 0;
  }

  async read(files) {
    for (const file of files) {
      if (file.size > MAX_BYTES) throw new Error(`${file.name} has more than ${MAX_BYTES} bytes`);
      this.add({ name: file.name, url: await readUrl(file) });
    }
  }

  add(image) {
    const button = Object.assign(document.createElement("button"), { title: "Remove" });
    button.append(thumbnail(image));
    button.onclick = () => {
      this.#images.delete(image);
      button.remove();
    };
    this.#images.add(image);
    this.#view.append(button);
  }

  take() {
    const images = [...this.#images];
    this.#images.clear();
    this.#view.replaceChildren();
    return images;
  }
}
