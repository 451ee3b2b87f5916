import PhotosUI
import SwiftUI

@main
struct ScreeningApp: App {
    var body: some Scene {
        WindowGroup { ScreeningView() }
    }
}

struct ScreeningView: View {
    @State private var classifier: Classifier?
    @State private var picked: PhotosPickerItem?
    @State private var showsCamera = false
    @State private var photo: UIImage?
    @State private var finding: Finding?
    @State private var message = "Loading the model…"

    var body: some View {
        List {
            if let about = classifier?.about {
                Text(verbatim: about.text("warning")).bold()
                ForEach(about.cautions, id: \.self) { Text(verbatim: $0) }
                Section(about.title) {
                    Text(verbatim: about.text("instruction"))
                    Button(about.text("take")) { showsCamera = true }
                        .disabled(!UIImagePickerController.isSourceTypeAvailable(.camera))
                    PhotosPicker(about.text("pick"), selection: $picked, matching: .images)
                }
                if let photo = photo, let finding = finding {
                    Section {
                        Text(verbatim: finding.label).font(.title).bold()
                        Text(verbatim: finding.next)
                        if !finding.probabilities.isEmpty {
                            Text(verbatim: about.text(about.calibrated ? "calibrated" : "not_calibrated"))
                                .font(.caption)
                        }
                        ForEach(finding.probabilities.indices, id: \.self) { index in
                            let percent = Int((100 * finding.probabilities[index]).rounded())
                            LabeledContent(about.labels[index], value: "\(percent)%")
                        }
                        Image(uiImage: photo).resizable().scaledToFit()
                    }
                }
                Text(verbatim: about.version).foregroundStyle(.secondary)
            }
            Text(verbatim: message).foregroundStyle(.secondary)
        }
        .task { await load() }
        .onChange(of: picked) { Task { await examinePicked() } }
        .fullScreenCover(isPresented: $showsCamera) {
            Camera { taken in
                showsCamera = false
                if taken != nil { examine(taken) }
            }
        }
    }

    @MainActor private func load() async {
        classifier = try? await Classifier.load()
        message = classifier?.about.text("privacy") ?? "The model could not be loaded."
    }

    @MainActor private func examinePicked() async {
        let data = try? await picked?.loadTransferable(type: Data.self)
        // Python scales a 16-bit PNG by the bits in use, and Core Graphics does not.
        let isDeep = data.map { $0.count > 24 && $0.starts(with: [0x89, 0x50]) && $0[24] == 16 } ?? false
        examine(isDeep ? nil : data.flatMap { UIImage(data: $0) })
    }

    @MainActor private func examine(_ image: UIImage?) {
        photo = image
        finding = image.flatMap { try? classifier?.classify($0) }
        message = classifier?.about.text(finding == nil ? "unreadable" : "privacy") ?? message
    }
}
