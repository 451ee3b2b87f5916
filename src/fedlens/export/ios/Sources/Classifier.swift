import CoreML
import UIKit

/// The keys of export.json that the app uses.
struct About: Decodable {
    let title: String
    let labels: [String]
    let positive: Int?
    let threshold: Double?
    let calibrated: Bool
    let size: Int
    let fit: String
    let cautions: [String]
}

struct Finding {
    let label: String
    let probabilities: [Double]
}

struct Classifier {
    let about: About
    let model: MLModel

    static func load() async throws -> Classifier {
        guard let folder = Bundle.main.url(forResource: "Model", withExtension: nil) else {
            throw CocoaError(.fileNoSuchFile)
        }
        let text = try Data(contentsOf: folder.appendingPathComponent("export.json"))
        let about = try JSONDecoder().decode(About.self, from: text)
        let package = folder.appendingPathComponent("model.mlpackage")
        let compiled = try await MLModel.compileModel(at: package)
        return Classifier(about: about, model: try MLModel(contentsOf: compiled))
    }

    func classify(_ photo: UIImage) throws -> Finding {
        guard let pixels = square(of: photo).cgImage,
            let constraint = model.modelDescription.inputDescriptionsByName["image"]?.imageConstraint
        else { throw CocoaError(.fileReadCorruptFile) }
        let image = try MLFeatureValue(cgImage: pixels, constraint: constraint)
        let input = try MLDictionaryFeatureProvider(dictionary: ["image": image])
        let output = try model.prediction(from: input)
        guard let values = output.featureValue(for: "probabilities")?.multiArrayValue else {
            throw CocoaError(.fileReadCorruptFile)
        }
        let probabilities = about.labels.indices.map { values[$0].doubleValue }
        return Finding(label: about.labels[decide(probabilities)], probabilities: probabilities)
    }

    private func decide(_ probabilities: [Double]) -> Int {
        var candidates = Array(probabilities.indices)
        if let positive = about.positive, let threshold = about.threshold {
            if probabilities[positive] >= threshold { return positive }
            candidates.remove(at: positive)
        }
        return candidates.max { probabilities[$0] < probabilities[$1] } ?? 0
    }

    /// Drawing also turns the photo upright.
    private func square(of photo: UIImage) -> UIImage {
        let side = CGFloat(about.size)
        var width = photo.size.width * photo.scale
        var height = photo.size.height * photo.scale
        if about.fit == "resize" {
            width = side
            height = side
        } else if about.fit != "center" {
            let scale = side / (about.fit == "crop" ? min(width, height) : max(width, height))
            width *= scale
            height *= scale
        }
        let format = UIGraphicsImageRendererFormat()
        format.scale = 1
        format.opaque = true
        format.preferredRange = .standard
        let place = CGRect(x: (side - width) / 2, y: (side - height) / 2, width: width, height: height)
        let renderer = UIGraphicsImageRenderer(size: CGSize(width: side, height: side), format: format)
        return renderer.image { context in
            context.cgContext.interpolationQuality = .high
            photo.draw(in: place)
        }
    }
}
