// swift-tools-version: 5.9
// An app package: open its folder in Xcode, and choose your team under Signing.
import AppleProductTypes
import PackageDescription

let package = Package(
    name: "Screening",
    platforms: [.iOS("17.0")],
    products: [
        .iOSApplication(
            name: "Screening",
            targets: ["App"],
            bundleIdentifier: "org.example.screening",
            displayVersion: "1.0",
            bundleVersion: "1",
            supportedDeviceFamilies: [.phone, .pad],
            supportedInterfaceOrientations: [.portrait],
            capabilities: [.camera(purposeString: "The photo is examined on this device.")]
        )
    ],
    targets: [
        .executableTarget(name: "App", path: "Sources", resources: [.copy("Model")])
    ]
)
