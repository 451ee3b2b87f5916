import CoreML
import UIKit

/// The keys of export.json that the app uses.
struct About: Decodable {
    let title: String
    let labels: [String]
    let calibrated: Bool
    let size: Int
    let fit: String
    let cautions: [String]
    let advice: [String]
    let leastSide: Double
    let doubts: [String]
    let texts: [String: String]
    let id: String
    let date: String

    enum CodingKeys: String, CodingKey {
        case title, labels, calibrated, size, fit, cautions
        case advice, doubts, texts, id, date
        case leastSide = "least_side"
    }

    func text(_ key: String) -> String { texts[key] ?? key }

    var version: String {
        text("version").replacingOccurrences(of: "{id}", with: id)
            .replacingOccurrences(of: "{date}", with: date)
    }
}

struct Finding {
    let label: String
    let next: String
    /// Empty where there is no answer, since they would read as one.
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
        func numbers(_ name: String) -> [Double] {
            guard let values = output.featureValue(for: name)?.multiArrayValue else { return [] }
            return (0..<values.count).map { values[$0].doubleValue }
        }
        let probabilities = numbers("probabilities")
        let doubts = numbers("doubts")
        let plausible = numbers("plausible")
        guard probabilities.count == about.labels.count,
            (probabilities + doubts + plausible).allSatisfy({ $0.isFinite }),
            let decided = numbers("decision").firstIndex(of: 1)
        else { throw CocoaError(.fileReadCorruptFile) }

        // As in Python's `limits.reasons_from`.
        let side = Double(min(photo.size.width, photo.size.height) * photo.scale)
        let doubt = doubts.firstIndex { $0 > 0 }.map { about.doubts[$0] }
        if let reason = side < about.leastSide ? "too_small" : doubt {
            let next = about.text(reason) + " " + about.text("if_again")
            return Finding(label: about.text("cannot_judge"), next: next, probabilities: [])
        }
        if plausible.indices.contains(where: { (plausible[$0] > 0) != ($0 == decided) }) {
            return Finding(label: about.text("unsure"), next: about.text("after_unsure"), probabilities: [])
        }
        return Finding(label: about.labels[decided], next: about.advice[decided], probabilities: probabilities)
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
