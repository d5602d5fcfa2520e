// Not built: it needs Xcode. It fits any model compiled with `--name predictor --target aarch64-ios`.
import Foundation
import predictor

struct PredictorError: Error {
    let message: String
}

/// Its dimensions and tensors are in the order of predictor.h. Use it from one thread at a time, and not the main one.
final class Predictor {
    private var pool: UnsafeMutablePointer<tensorkiln_pool>?
    private var model: OpaquePointer?
    private var context: OpaquePointer?
    private var workspace = UnsafeMutableRawBufferPointer(start: nil, count: 0)
    private let about = predictor_describe()!.pointee

    /// Maps predictor.weights, so the system can page it in and out.
    init(weights: URL, threads: Int32) throws {
        try check(predictor_pool_create(threads, &pool))
        var options = tensorkiln_open_options()
        options.pool = UnsafePointer(pool)
        try check(predictor_model_open(weights.path, &options, &model))
        try check(predictor_context_create(model, pool, &context))
    }

    deinit {
        predictor_context_destroy(context)
        predictor_model_close(model)
        predictor_pool_destroy(pool)
        workspace.deallocate()
    }

    /// Sets the sizes for the runs that follow. With none, each dimension gets its typical size.
    func prepare(_ dimensions: [Int64] = []) throws {
        let typical = (0..<Int(about.dimension_count)).map { about.dimensions[$0]!.pointee.typical }
        guard dimensions.isEmpty || dimensions.count == typical.count else {
            throw PredictorError(message: "give one size for each dimension that predictor.h lists")
        }
        var size = 0
        try checkContext(predictor_context_prepare(context, dimensions.isEmpty ? typical : dimensions, &size))
        if size > workspace.count {
            workspace.deallocate()
            workspace = .allocate(byteCount: size, alignment: Int(TENSORKILN_ALIGNMENT))
        }
    }

    /// Takes and gives the bytes of dense, row-major tensors.
    func run(_ inputs: [Data]) throws -> [Data] {
        let sizes = try (0..<about.input_count).map {
            try bytes(about.inputs[Int($0)], predictor_context_input_shape(context, $0))
        }
        guard inputs.map(\.count) == sizes else {
            throw PredictorError(message: "the inputs must have \(sizes) bytes")
        }
        let sources = sizes.map(allocate), results = try outputSizes().map(allocate)
        defer { (sources + results).forEach { $0.deallocate() } }
        for (source, input) in zip(sources, inputs) { source.copyBytes(from: input) }

        let from = sources.map { UnsafeRawPointer($0.baseAddress) }, to = results.map(\.baseAddress)
        try checkContext(predictor_context_run(context, from, to, workspace.baseAddress, workspace.count))
        // A size that depends on the data is known only now.
        return zip(results, try outputSizes()).map { Data($0.prefix($1)) }
    }

    private func allocate(_ size: Int) -> UnsafeMutableRawBufferPointer {
        .allocate(byteCount: size, alignment: Int(TENSORKILN_ALIGNMENT))
    }

    private func outputSizes() throws -> [Int] {
        try (0..<about.output_count).map {
            try bytes(about.outputs[Int($0)], predictor_context_output_shape(context, $0))
        }
    }

    private func bytes(_ tensor: UnsafePointer<tensorkiln_tensor>?, _ shape: UnsafePointer<Int64>?) throws -> Int {
        guard let tensor = tensor?.pointee, let shape else {
            throw PredictorError(message: "prepare has not been called")
        }
        return (0..<Int(tensor.rank)).reduce(Int(tensor.element_size)) { $0 * Int(shape[$1]) }
    }

    private func check(_ status: tensorkiln_status) throws {
        if status != TENSORKILN_OK { throw PredictorError(message: String(cString: predictor_status_message(status))) }
    }

    private func checkContext(_ status: tensorkiln_status) throws {
        if status != TENSORKILN_OK { throw PredictorError(message: String(cString: predictor_context_message(context))) }
    }
}
