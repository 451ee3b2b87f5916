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
            Text("For research only. This is not a diagnosis.").bold()
            if let about = classifier?.about {
                ForEach(about.cautions, id: \.self) { Text(verbatim: $0) }
                Section(about.title) {
                    Button("Take a photo") { showsCamera = true }
                        .disabled(!UIImagePickerController.isSourceTypeAvailable(.camera))
                    PhotosPicker("Pick a photo", selection: $picked, matching: .images)
                }
                if let photo = photo, let finding = finding {
                    Section(about.calibrated ? "Calibrated probability" : "Score, not calibrated") {
                        Text(verbatim: finding.label).font(.title).bold()
                        ForEach(about.labels.indices, id: \.self) { index in
                            let percent = Int((100 * finding.probabilities[index]).rounded())
                            LabeledContent(about.labels[index], value: "\(percent)%")
                        }
                        Image(uiImage: photo).resizable().scaledToFit()
                    }
                }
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
        message = classifier == nil ? "The model could not be loaded." : "The photo stays on this device."
    }

    @MainActor private func examinePicked() async {
        let data = try? await picked?.loadTransferable(type: Data.self)
        examine(data.flatMap { UIImage(data: $0) })
    }

    @MainActor private func examine(_ image: UIImage?) {
        photo = image
        finding = image.flatMap { try? classifier?.classify($0) }
        message = finding == nil ? "That photo could not be read." : "The photo stays on this device."
    }
}
